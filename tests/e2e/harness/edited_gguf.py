"""Saves an F32 GGUF file again in another way, with the `gguf` package."""

import struct

import gguf
import numpy as np

Type = gguf.GGUFValueType
_INTEGERS = {Type.UINT32, Type.INT32}


class EditedGguf:
    """Change `keys` and `tensors`, then `save`. A tensor is an array of floats, or (bytes by row, type)."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")]
        self.keys = {field.name: field.contents() for field in fields}
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}

    def save(self, path, *, version=3, alignment=32, integers=Type.UINT32, big_endian=False):
        order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
        keys = {"general.alignment": alignment} | self.keys
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), endianess=order)
        writer.data_alignment = alignment
        for key, value in keys.items():
            kind = Type.get_type(value)
            writer.add_key_value(key, value, integers if kind in _INTEGERS else kind)
        for name, tensor in self.tensors.items():
            values, kind = tensor if isinstance(tensor, tuple) else (tensor.copy(), None)
            writer.add_tensor(name, values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with path.open("r+b") as file:
            file.seek(4)
            file.write(struct.pack(">I" if big_endian else "<I", version))
        return path
