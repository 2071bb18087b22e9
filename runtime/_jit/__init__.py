"""What stands beside the CuTe DSL: its adapter, and the record of a trace's inputs.

Only `dsl` imports the DSL. Serving from a bundle loads none of this.
"""
