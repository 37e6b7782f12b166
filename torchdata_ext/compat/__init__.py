"""All that relies on another library's internals: private names, frames and objects' layouts.

Each use proves itself before it is trusted, and otherwise falls back to a public call or to no
shortcut. A test checks each against the installed library, so that a new release which moves one
fails there first.
"""
