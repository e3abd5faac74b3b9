"""The commands as functions. Each validates its arguments before it imports torch or starts Ray.

`preset`, `config` (a YAML file) and `settings` set the values of `Settings`; later ones take precedence.
`address` is a Ray cluster's address; by default the call runs on an embedded Ray. `quiet` hides progress output.
Invalid input raises `GramsldError`.
"""
