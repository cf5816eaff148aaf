"""Python values to serialized Examples and SequenceExamples.

`encoder.Encoder` is the only entry point. It encodes in two stages. First each value is *flattened*
to the lists of int64, float32 or bytes that store it. Then those lists are serialized. Between
the stages, `floats` decides whether doubles may round.

                input                    flattened by `features`    serialized by
    one record  a dict of values         `values.FlatList`          `record`
    a batch     columns or `dataframes`  `columns.FlatColumn`       `batch`

The two paths give the same bytes. Both exist because array operations have a fixed cost that a
batch repays and one record does not.
"""
