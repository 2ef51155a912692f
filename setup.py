"""Map the directories that CoOp users know into the aptune namespace.

Installed under their own names they would shadow a host's `datasets` and `trainers`.
"""

from setuptools import find_packages, setup

DIRECTORIES = ("configs", "datasets", "scripts", "third_party", "trainers")
MAPPED = {f"aptune.{name}": name for name in DIRECTORIES}

setup(
    packages=[*find_packages("src"), *MAPPED],
    package_dir={"aptune": "src/aptune", **MAPPED},
    package_data={
        "aptune": ["py.typed"],
        "aptune.compare": ["*.tsv"],
        "aptune.report": ["*.html"],
        "aptune.scripts": ["prelude.sh", "*/*.sh"],
        "aptune.configs": ["*/*.yaml", "*/*/*.yaml"],
    },
    include_package_data=False,
)
