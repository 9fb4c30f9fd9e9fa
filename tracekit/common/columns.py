"""Documented Parquet columns, from which schemas/ is generated."""

import pyarrow as pa


def column(name: str, kind: pa.DataType, doc: str) -> pa.Field:
    return pa.field(name, kind, metadata={"doc": doc})


def describe(fields: pa.Schema | pa.StructType) -> list[dict[str, object]]:
    described = []
    for field in fields:
        is_list = pa.types.is_large_list(field.type)
        kind = field.type.value_type if is_list else field.type
        name = "struct" if pa.types.is_struct(kind) else str(kind).removeprefix("large_")
        entry = {"name": field.name, "type": f"list[{name}]" if is_list else name}
        entry["description"] = field.metadata[b"doc"].decode()
        described.append(entry | ({"fields": describe(kind)} if pa.types.is_struct(kind) else {}))
    return described
