"""Makes the parts that a flow spreads over Ray into Prefect task runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings

from watchnext.components.cluster.spread import Call, Pending, submit


@task(cache_policy=NO_CACHE, persist_result=False)
def part(call: Call) -> bytes:
    return call()


@contextmanager
def parts_as_tasks() -> Iterator[None]:
    """Only with a Prefect server: other machines cannot reach the temporary one."""
    if not get_current_settings().api.url:
        yield
        return
    with ExitStack() as stack:

        @cache
        def runner() -> Any:
            from prefect_ray import RayTaskRunner

            return stack.enter_context(RayTaskRunner())

        def as_prefect_task(call: Call, name: str, cpus: int) -> Pending:
            from prefect_ray.context import remote_options

            with remote_options(num_cpus=cpus):
                future = runner().submit(part.with_options(name=name), {"call": call})
            return Pending(future.wrapped_future, future.result)

        stack.callback(submit.reset, submit.set(as_prefect_task))
        yield
