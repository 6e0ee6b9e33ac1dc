"""The APIs of OpenAI, Friendli, verbaflow and Vertex AI."""
