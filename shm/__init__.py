"""Memory that processes share: regions, mailboxes and the links between GPU workers."""
