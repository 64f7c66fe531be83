"""Encoders on tiny models, and GGUFs as other converters write them."""

import itertools

import gguf
import numpy as np

from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import EncodeJob
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.encoding.encoder import Encoder
from llamaserve.llama.loading.model import load
from llamaserve.worker.encoding import EncodingRunner, prepare_encoding
from tests.support.described import describe


class SerialEncoder(EncodingRunner):
    def start(self, job):
        self.add(prepare_encoding(self._encoder, job)[0])

    def encode(self, request):
        self.start(EncodeJob(request))
        while not (outputs := self.step()):
            pass
        if outputs[0].error:
            raise outputs[0].error
        return outputs[0].encoded


def open_encoder(path, context=512, **options):
    return SerialEncoder(
        Encoder(
            load(
                LoadOptions(files=ModelFiles.of(path), context=context, kind=describe(path).kind, **options), threads=1
            )
        )
    )


_COPIES = itertools.count()  # Windows can't overwrite one that is still mapped


def rewrite(path, architecture=None, metadata=None, tensors=None):
    """A copy of a GGUF with some keys and tensors replaced. None removes one."""
    reader = gguf.GGUFReader(path)
    old = reader.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(path.with_name(f"rewritten-{next(_COPIES)}.gguf"), architecture or old)
    kept = [key for key in reader.fields if not key.startswith(("GGUF.", "general."))]
    values = {key.replace(f"{old}.", f"{out.arch}."): reader.fields[key].contents() for key in kept} | (metadata or {})
    for key, value in values.items():
        if value is not None:
            out.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            )
    for name, data in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if data is not None:
            out.add_tensor(name, np.asarray(data))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.path
