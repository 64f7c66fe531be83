"""What the engine says about a GGUF, asked in this process."""

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.loading.describe import describe_open
from llamaserve.llama.loading.header import read_header
from llamaserve.llama.loading.model import open_model


def describe(path):
    header = read_header(ModelFiles.of(path))
    with open_model(LoadOptions(files=ModelFiles.of(path), context=0), header, dry=True) as model:
        return describe_open(path, model, header)
