from unittest.mock import patch

import gguf


def with_metadata(metadata):
    """Adds these keys to every GGUF that is written meanwhile."""
    write_header = gguf.GGUFWriter.write_header_to_file
    adders = {str: "add_string", int: "add_uint32", float: "add_float32"}

    def add_first(writer):
        for key, value in metadata.items():
            getattr(writer, adders[type(value)])(key, value)
        write_header(writer)

    return patch.object(gguf.GGUFWriter, "write_header_to_file", add_first)
