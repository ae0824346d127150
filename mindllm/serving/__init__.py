"""OpenAI's API over a `Generator`. Only `app` needs the web framework."""
