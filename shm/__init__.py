"""Provides the memory that processes share: plain regions, mailboxes, and the links between GPU workers."""
