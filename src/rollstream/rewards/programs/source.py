"""Small questions about Python source, for both tests and programs."""

import ast
import symtable
import warnings

_FILE_NAME = "<graded source>"
# A model's or a data set's source is no concern of whoever reads the log.
warnings.filterwarnings("ignore", module=_FILE_NAME)

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef


def parse(source: str) -> ast.Module:
    """Return the syntax tree of source that compiles. Raises SyntaxError for any other."""
    try:
        compile(source, _FILE_NAME, "exec", dont_inherit=True)
        return ast.parse(source, _FILE_NAME)
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise SyntaxError(str(error)) from None


def statements(source: str) -> list[ast.stmt]:
    """Return the top-level statements of source, or [] if it does not compile."""
    try:
        return parse(source).body
    except SyntaxError:
        return []


def names_read(*nodes: ast.AST) -> set[str]:
    """Return the variables that these nodes read, in any scope."""
    return {n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def free_names(*body: ast.stmt) -> set[str]:
    """Return the global variables that these statements read and do not bind. Local ones are not among them."""
    module = symtable.symtable("\n".join(map(ast.unparse, body)), _FILE_NAME, "exec")
    names, scopes = set(), [module]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        names |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names - {symbol.get_name() for symbol in module.get_symbols() if symbol.is_local()}


def names_bound(*nodes: ast.AST) -> set[str]:
    """Return the variables that these statements bind in their own scope."""
    names = set()
    for node in nodes:
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple | ast.List):
            names |= names_bound(*ast.iter_child_nodes(node))
    return names
