"""The files with which a TensorFlow Datasets folder describes its records.

To read, `description` parses `features.json` into leaves, `schemas` turns those into a `Schema`,
and `labels` finds the names of classes. To write, `describing` goes from a `Schema` to leaves and
their JSON, `checking` tries them on the records, and `publishing` writes the files.
"""
