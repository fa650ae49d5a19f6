"""OpenAI's Responses protocol, without its stored state."""
