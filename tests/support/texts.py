"""Small text datasets."""


def get_entities(example):
    return [example.text[start:end] for start, end in example.spans]


def make_table(classes, rows_per_class):
    rows = (f"text {i} of {c},kind {c}\n" for c in classes for i in range(rows_per_class))
    return "text,label\n" + "".join(rows)
