"""The C++ core. Each submodule has its own stub beside this one."""
