"""Formats a module's public functions and classes as Markdown, for `tools.reference_docs`.

Objects are found at run time, since many array functions are made by factories. Signatures come from their source
text, or from the stub of a Cython module, so that they do not depend on how a Python version prints types and defaults.
"""

import ast
import enum
import functools
import inspect
import itertools
import sys
import textwrap
from pathlib import Path

LINE_WIDTH = 110
PUBLIC_SPECIAL_METHODS = ("__call__", "__getitem__")


def format_name_list(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 120)


def format_table(header, rows):
    lines = (" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (header, *rows))
    first, *rest = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


@functools.cache
def parse_module(module_name):
    """Return the syntax tree of a Python module, or of the stub of a Cython module."""
    path = Path(sys.modules[module_name].__file__)
    if path.suffix != ".py":
        path = path.with_name(f"{path.name.partition('.')[0]}.pyi")
    return ast.parse(path.read_text())


def is_in_package(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "nnrt"


def find_function_node(function):
    function = inspect.unwrap(getattr(function, "__func__", function))
    return next(
        node
        for node in ast.walk(parse_module(function.__globals__["__name__"]))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and [*getattr(node, "decorator_list", ()), node][0].lineno == function.__code__.co_firstlineno
    )


def list_class_statements(cls):
    """Return each statement of `cls` and its bases in nnrt, bases first, with the docstring that follows it."""
    statements = []
    for base in filter(is_in_package, reversed(cls.__mro__)):
        classes = (node for node in parse_module(base.__module__).body if isinstance(node, ast.ClassDef))
        body = next(node.body for node in classes if node.name == base.__name__)
        for statement, following in itertools.zip_longest(body, body[1:]):
            match following:
                case ast.Expr(ast.Constant(str(docstring))):
                    statements.append((statement, inspect.cleandoc(docstring)))
                case _:
                    statements.append((statement, ""))
    return statements


def list_fields(cls):
    """Return the annotation, default and docstring of each public annotated attribute of `cls`, by name."""
    return {
        node.target.id: (ast.unparse(node.annotation), ast.unparse(node.value) if node.value else "", docstring)
        for node, docstring in list_class_statements(cls)
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
    }


def format_signature(name, node):
    """Return a code block with the signature of the function `node`, without `self` or `cls`."""
    arguments = node.args

    def format_parameter(argument, default=None, prefix=""):
        annotation = f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
        assignment = f"{' = ' if annotation else '='}{ast.unparse(default)}" if default else ""
        return f"{prefix}{argument.arg}{annotation}{assignment}"

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(format_parameter, positional, defaults, strict=True))
    if arguments.posonlyargs:
        parameters.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(format_parameter(arguments.vararg, prefix="*") if arguments.vararg else "*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    if arguments.kwarg:
        parameters.append(format_parameter(arguments.kwarg, prefix="**"))
    parameters = list(itertools.dropwhile(("self", "cls", "/").__contains__, parameters))
    has_result = getattr(node, "returns", None) and node.name != "__init__"
    result = f" -> {ast.unparse(node.returns)}" if has_result else ""
    signature = f"{name}({', '.join(parameters)}){result}"
    if len(signature) > LINE_WIDTH:
        signature = f"{name}(\n{''.join(f'    {parameter},\n' for parameter in parameters)}){result}"
    return f"```text\n{signature}\n```"


def format_docstring(value):
    return inspect.cleandoc(value.__doc__ or "")


def list_assigned_methods(cls, statements):
    """Return the public methods and properties that are assigned, except the aliases of special methods."""
    assignments = (
        [node.id for target in statement.targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        for statement in statements
        if isinstance(statement, ast.Assign)
    )
    return sorted(
        name
        for names in assignments
        if not any(name.startswith("_") for name in names)
        for name in names
        if inspect.isroutine(member := getattr(cls, name)) or isinstance(member, property)
    )


def format_class(name, cls):
    """Yield the paragraphs that describe `cls` and its members."""
    statements = [node for node, _ in list_class_statements(cls)]
    methods = {
        node.name: node
        for node in statements
        if isinstance(node, ast.FunctionDef)
        and not any(ast.unparse(x).endswith(".setter") for x in node.decorator_list)
    }
    if "__init__" in methods:
        yield format_signature(name, methods["__init__"])
    # `__doc__` would be generated text for a dataclass or named tuple that has no docstring.
    class_node = next(x for x in parse_module(cls.__module__).body if getattr(x, "name", None) == cls.__name__)
    yield ast.get_docstring(class_node)
    if issubclass(cls, enum.Enum):
        yield format_name_list(f"{key}={member.value}" for key, member in cls.__members__.items())
    elif issubclass(cls, Exception):
        yield f"Bases: {format_name_list(base.__name__ for base in cls.__bases__)}."
    if fields := list_fields(cls):
        rows = [
            (f"`{key}`", f"`{annotation}`", f"`{default}`" if default and "field(" not in default else "", docstring)
            for key, (annotation, default, docstring) in fields.items()
        ]
        yield format_table(("Attribute", "Type", "Default", "Description"), rows)
    if assigned_names := list_assigned_methods(cls, statements):
        yield f"Members besides those below: {format_name_list(assigned_names)}."
    for key, node in methods.items():
        if key.startswith("_") and key not in PUBLIC_SPECIAL_METHODS:
            continue
        yield f"### `{name}.{key}`"
        if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
            yield f"```text\n{key}: {ast.unparse(node.returns)}\n```"
        else:
            yield format_signature(key, node)
        yield ast.get_docstring(node) or format_docstring(getattr(cls, key))


def list_public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and callable(value)
        and getattr(value, "__self__", value).__module__ == module.__name__
    ]


def format_members(module, prefix=""):
    """Yield the paragraphs that describe the public names of `module`, and of its submodules without a page."""
    external_names = []
    for name in sorted(list_public_names(module), key=lambda name: (name.lower(), name)):
        value = getattr(module, name)
        if inspect.ismodule(value):
            if not hasattr(value, "__path__"):
                yield from format_members(value, f"{prefix}{name}.")
        elif not is_in_package(getattr(value, "__self__", value)):
            external_names.append(name)
        else:
            yield f"## `{prefix}{name}`"
            if inspect.isroutine(value):
                yield format_signature(name, find_function_node(value))
                yield format_docstring(value)
            else:
                yield from format_class(name, value if inspect.isclass(value) else type(value))
    if external_names:
        yield from ("## Names from NumPy", format_name_list(external_names))
