"""The files with which a TensorFlow Datasets folder describes its records.

`description` reads them, as leaves and class names. `schemas` turns leaves into a `Schema`.
`publishing` goes the other way, from a `Schema` to leaves and then to the files.
"""
