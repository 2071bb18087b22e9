"""The records behind a kernel's public variants, for tests that look at plans and cubins."""

from runtime._kernel import dispatcher_of


def stored_variants(kernel):
    return dispatcher_of(kernel).variants()
