"""A calculator for the built-in `tools` workflow. Its signature and docstring are all that the model is told."""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Work out an expression of numbers, + - * / and brackets."""
    return f"{value_of(ast.parse(expression.strip(), mode='eval').body):.12g}"


def value_of(node: ast.expr) -> float:
    # Never `eval`: a model wrote this text.
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError(f"cannot work out {ast.unparse(node)}")
