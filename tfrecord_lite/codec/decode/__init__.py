"""From payloads to arrays, a block of records at a time.

`scan` finds the map entries, `table` arranges the wanted ones by key and record, `lists` decodes
their values, and `columns` shapes those as each feature type asks. `decoder` runs these stages
under a schema, and `schemaless` needs only `scan` and `lists`. `single` and `large` are short paths
for one record at a time, and `protobuf_fallback` takes what the others cannot read.
"""
