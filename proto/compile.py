"""Compile every .proto file in this folder into tfrecord_lite/proto. Run by `make proto`."""

import sys
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).resolve().parent
# Protobuf registers each file under its path, and a bare `example.proto` is taken by other readers.
REGISTERED_FOLDER = "tfrecord_lite/proto"

if __name__ == "__main__":
    options = [
        f"--proto_path={REGISTERED_FOLDER}={HERE}",
        f"--python_out={HERE.parent}",
        f"--pyi_out={HERE.parent}",
    ]
    files = [f"{REGISTERED_FOLDER}/{path.name}" for path in sorted(HERE.glob("*.proto"))]
    sys.exit(protoc.main(["protoc", *options, *files]))
