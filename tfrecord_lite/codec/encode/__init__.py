"""Python values to serialized Examples and SequenceExamples.

`encoder.Encoder` is the only entry point. It encodes in two stages. First each value is *flattened*
to the lists of int64, float32 or bytes that store it. Then those lists are serialized. Between
the stages, `floats` decides whether doubles may round.

                input                   flattened by `features`    in `serialize`
    one record  a dict of values        `values.FlatList`          `record_parts`
    a batch     a table of `columns`    `values.FlatColumn`        `encode_frames`

The two paths give the same bytes. Both exist because array operations have a fixed cost that a
batch repays and one record does not.
"""
