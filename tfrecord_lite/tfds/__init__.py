"""The files with which a TensorFlow Datasets folder describes its records.

`description` turns `features.json` into leaves and back, `schemas` turns leaves into a `Schema` and
back, and `folder` finds the names of classes. `publishing` writes the files, once `checking` has
tried the leaves on the records.
"""
