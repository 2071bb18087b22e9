"""The only part of the runtime that imports the CuTe DSL. Serving from a bundle never loads it."""
