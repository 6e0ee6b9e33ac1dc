"""An app's own schema: the operator's types and prompts, served at `/app/graphql`."""
