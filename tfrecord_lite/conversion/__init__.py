"""Converting between TFRecord and other file formats, as a read and then a write.

`api` checks the arguments, has `detect` find the source's format, and publishes the result. The
read is in `from_records` for TFRecord files and `Dataset`s, and in `from_tables` for the other
formats. Either cuts the write into `tasks`, which run here or on workers. Each file format is a
module in `formats`.
"""
