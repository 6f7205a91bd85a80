"""Every private or version-dependent use of JAX.

The rest of devplace imports JAX's public API and these modules, nothing else.
"""
