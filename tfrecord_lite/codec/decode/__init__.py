"""From payloads to arrays, a block of records at a time.

`table` arranges the wanted map entries by key and record, `lists` decodes their values, and
`columns` shapes those as each feature type asks. `decoder` runs these stages under a schema, and
`schemaless` needs only `lists`. `single` is a short path for one record, and `protobuf_fallback`
takes what the others cannot read.
"""
