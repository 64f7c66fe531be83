"""What the engine says about a GGUF, asked in this process."""

from llamaserve.core.plan import LoadOptions
from llamaserve.llama.describe import describe_open
from llamaserve.llama.header import read_header
from llamaserve.llama.loading import open_model


def describe(path):
    header = read_header(path)
    with open_model(LoadOptions(path=path, context=0), header, dry=True) as model:
        return describe_open(path, model, header)
