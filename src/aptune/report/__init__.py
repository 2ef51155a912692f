"""The HTML report. It reads only run directories and logs."""
