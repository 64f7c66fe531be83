"""Binds the engine's C functions that llama-cpp-python leaves out. The structs copy those of the pinned version."""

import ctypes
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import llama_cpp

# The wheel holds several copies of each library. Opening one by path would start a second device registry.
library: ctypes.CDLL = llama_cpp.llama_cpp._lib


def declare(name: str, result: Any, *arguments: Any) -> Any:
    """Returns a callable for a C function of the loaded engine, given its result type and argument types."""
    # A Windows handle finds only its own symbols. Opening a loaded DLL by name returns the same one.
    others = ["ggml-base.dll", "ggml.dll"] if sys.platform == "win32" else []
    home = next((home for home in (library, *map(ctypes.CDLL, others)) if hasattr(home, name)), library)
    return ctypes.CFUNCTYPE(result, *arguments)((name, home))


def declare_in_backend(backend: str, name: str, result: Any, *arguments: Any) -> Any:
    """Does as `declare` for a back end such as "CPU" or "RPC". Returns None if the engine lacks it."""
    registry = backend_by_name(backend.encode())
    address = registry and _backend_function(registry, name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address) if address else None


class GgufParams(ctypes.Structure):  # gguf_init_params in gguf.h
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class ThreadPoolParams(ctypes.Structure):  # ggml_threadpool_params in ggml.h
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class DeviceProperties(ctypes.Structure):  # ggml_backend_dev_props in ggml-backend.h
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),  # the address on the PCI bus, if it is known
        ("caps", c_bool * 5),
    )


class TensorPlacement(ctypes.Structure):  # llama_model_tensor_buft_override in llama.h
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


backend_by_name = declare("ggml_backend_reg_by_name", c_void_p, c_char_p)
backend_device_count = declare("ggml_backend_reg_dev_count", c_size_t, c_void_p)
backend_device = declare("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
_backend_function = declare("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)

device_count = declare("ggml_backend_dev_count", c_size_t)
device = declare("ggml_backend_dev_get", c_void_p, c_size_t)
device_description = declare("ggml_backend_dev_description", c_char_p, c_void_p)
device_type = declare("ggml_backend_dev_type", c_int, c_void_p)
device_memory = declare("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
device_properties = declare("ggml_backend_dev_get_props", None, c_void_p, POINTER(DeviceProperties))
device_backend = declare("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
device_buffer_type = declare("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
buffer_type_name = declare("ggml_backend_buft_name", c_char_p, c_void_p)
cpu_buffer_type = declare("ggml_backend_cpu_buffer_type", c_void_p)
allocate_buffer = declare("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
free_buffer = declare("ggml_backend_buffer_free", None, c_void_p)

thread_pool_defaults = declare("ggml_threadpool_params_default", ThreadPoolParams, c_int)
attach_thread_pool = declare("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)

gguf_open = declare("gguf_init_from_file", c_void_p, c_char_p, GgufParams)
gguf_free = declare("gguf_free", None, c_void_p)
gguf_data_offset = declare("gguf_get_data_offset", c_size_t, c_void_p)
gguf_key_count = declare("gguf_get_n_kv", c_int64, c_void_p)
gguf_key = declare("gguf_get_key", c_char_p, c_void_p, c_int64)
gguf_value_type = declare("gguf_get_kv_type", c_int, c_void_p, c_int64)
gguf_string = declare("gguf_get_val_str", c_char_p, c_void_p, c_int64)
gguf_value = declare("gguf_get_val_data", c_void_p, c_void_p, c_int64)
gguf_array_type = declare("gguf_get_arr_type", c_int, c_void_p, c_int64)
gguf_array_length = declare("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
gguf_array = declare("gguf_get_arr_data", c_void_p, c_void_p, c_int64)
gguf_tensor_count = declare("gguf_get_n_tensors", c_int64, c_void_p)
gguf_tensor_name = declare("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_tensor_type = declare("gguf_get_tensor_type", c_int, c_void_p, c_int64)
gguf_tensor_offset = declare("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_tensor_size = declare("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
