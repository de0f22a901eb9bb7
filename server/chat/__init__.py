"""Chat for every protocol: a conversation becomes a prompt and a grammar, and the output becomes a reply."""
