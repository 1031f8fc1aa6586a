"""A plugin that rewrites the server's modules as they are imported, so that any one await can raise.

An await whose result is used raises in place of its work, as that work would if it failed. One whose result
is not, such as a clean-up, raises once its work is done.
"""

import ast
import builtins
import inspect
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from moorage import sdk

MODULES = (
    "moorage.core.serving.",
    "moorage.core.placement.session",
    "moorage.core.process.pool",
    "moorage.core.process.child",
    "moorage.plugins.upstream.",
)
armed, reached = set(), set()


async def fault_point(site, work, is_used):
    reached.add(site)
    if site not in armed:
        return await work
    armed.clear()
    if not is_used:
        await work
    elif inspect.iscoroutine(work):
        work.close()
    raise RuntimeError(f"injected at {site}")


class Rewriter(ast.NodeTransformer):
    def __init__(self, module):
        self.module, self.statements = module, set()

    def visit_Expr(self, node):
        self.statements.add(node.value)
        return self.generic_visit(node)

    def visit_Await(self, node):
        self.generic_visit(node)
        site, is_used = f"{self.module}:{node.lineno}:{node.col_offset}", node not in self.statements
        arguments = [ast.Constant(site), node.value, ast.Constant(is_used)]
        node.value = ast.Call(ast.Name("fault_point", ast.Load()), arguments, [])
        return node


class Loader(SourceFileLoader):
    def get_code(self, name):
        tree = Rewriter(name).visit(ast.parse(self.get_source(name)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith(MODULES) and (spec := PathFinder.find_spec(name, path)):
            spec.loader = Loader(name, spec.origin)
            return spec
        return None


if "serve" in sys.argv:
    builtins.fault_point = fault_point
    sys.meta_path.insert(0, Finder)


@sdk.hookimpl
def moorage_wrap_request(request, call_next):
    return call_next(request)


@sdk.hookimpl
def moorage_register_routes(host):
    from moorage.sdk.web import json_response

    async def arm(request):
        """Tells what was reached since the last call, and whether the last fault is still to come."""
        told = json_response({"reached": sorted(reached), "unfired": sorted(armed)})
        reached.clear()
        armed.clear()
        armed.update(request.query_params.getlist("site"))
        return told

    return [sdk.Route(path="/arm", handler=arm)]
