"""Every message and named state that workers, the coordinator and the driver share.

It uses the standard library only. docs/protocol.md explains how the messages work together.
"""
