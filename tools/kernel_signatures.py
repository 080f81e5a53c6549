"""Extract each kernel's argument struct from the Cython sources, so that the planner can pack it by field name.

The build runs this. It writes nnrt/kernels/signatures.json, which nnrt/kernels/signatures.py describes.
"""

import functools
import json
from pathlib import Path

from Cython.Compiler import ExprNodes, Nodes
from Cython.Compiler.TreeFragment import parse_from_strings

ROOT = Path(__file__).resolve().parent.parent
KERNEL_DIRECTORY = ROOT / "nnrt/kernels"
OUTPUT_PATH = KERNEL_DIRECTORY / "signatures.json"
SCALAR_TYPES = {"index_t": "int64", "int32_t": "int32", "int": "int32", "double": "float64", "float": "float32"}


class CythonModule:
    """The top-level declarations of a module's .pxd and .pyx files."""

    def __init__(self, name):
        self.name, self.structs, self.constants, self.imports, self.kernels = name, {}, {}, {}, {}
        self.function_types, self.kernel_docstrings = set(), {}
        for suffix in (".pxd", ".pyx"):
            path = (ROOT / name.replace(".", "/")).with_suffix(suffix)
            if path.exists():
                level = "module_pxd" if suffix == ".pxd" else None
                self._add_statement(parse_from_strings(path.stem, path.read_text(), level=level).body)

    def _add_statement(self, node):
        match node:
            case Nodes.StatListNode():
                for statement in node.stats:
                    self._add_statement(statement)
            case Nodes.CStructOrUnionDefNode():
                self.structs[node.name] = node
            case Nodes.CEnumDefNode():
                self.constants |= {item.name: item.value for item in node.items}
            case Nodes.FromCImportStatNode():
                self.imports |= {name: node.module_name for _, name, *_ in node.imported_names}
            case Nodes.CTypeDefNode() if isinstance(node.declarator, Nodes.CFuncDeclaratorNode):
                self.function_types.add(node.declarator.declared_name())
            case Nodes.CFuncDefNode() if node.api:
                self.kernels[node.declarator.declared_name()] = get_type_name(node.declarator.args[0].base_type)
                self.kernel_docstrings[node.declarator.declared_name()] = node.doc or ""

    def find_definition(self, name):
        """Return the module that defines `name`."""
        return load_module(self.imports[name]).find_definition(name) if name in self.imports else self

    def lookup(self, name):
        """Return the value of an enum constant. Cython's constant evaluator calls this method by name."""
        module = self.find_definition(name)
        return module.constants[name].compile_time_value(module)


load_module = functools.cache(CythonModule)


def get_type_name(node):
    return node.name if isinstance(node, Nodes.CSimpleBaseTypeNode) else get_type_name(node.base_type)


def add_struct(module, name, structs):
    """Add the struct `name` and its nested structs to `structs`, and return its key."""
    module = module.find_definition(name)
    key, declarations = f"{module.name.removeprefix('nnrt.kernels.')}.{name}", module.structs[name].attributes
    fields = []
    for declaration in declarations:
        (declarator,), type_name, length = declaration.declarators, get_type_name(declaration.base_type), None
        is_pointer = isinstance(declarator, Nodes.CPtrDeclaratorNode)
        while isinstance(declarator, Nodes.CPtrDeclaratorNode):
            declarator = declarator.base
        if isinstance(declarator, Nodes.CArrayDeclaratorNode):
            is_flexible = declaration is declarations[-1] and isinstance(declarator.dimension, ExprNodes.IntNode)
            length = "flexible" if is_flexible else declarator.dimension.compile_time_value(module)
            declarator = declarator.base
        if is_pointer:
            field_type = "pointer"
        elif type_name in module.function_types:
            field_type = "int64"
        elif type_name == "int" and declaration.base_type.longness == -1:
            field_type = "int16"
        else:
            field_type = SCALAR_TYPES.get(type_name) or add_struct(module, type_name, structs)
        fields.append([declarator.name, field_type, length])
    assert structs.setdefault(key, fields) == fields, f"two structs have the key {key}"
    return key


def extract_signatures():
    kernels, structs = {}, {}
    for path in sorted(KERNEL_DIRECTORY.rglob("*.pyx")):
        module = load_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for function, struct_name in module.kernels.items():
            assert function not in kernels, f"two kernels are named {function}"
            kernels[function] = [module.name, add_struct(module, struct_name, structs)]
    return {"kernels": kernels, "structs": structs}


if __name__ == "__main__":
    sources = [Path(__file__), *KERNEL_DIRECTORY.rglob("*.pyx"), *KERNEL_DIRECTORY.rglob("*.pxd")]
    if not OUTPUT_PATH.exists() or max(path.stat().st_mtime for path in sources) > OUTPUT_PATH.stat().st_mtime:
        OUTPUT_PATH.write_text(json.dumps(extract_signatures(), separators=(",", ":")))
