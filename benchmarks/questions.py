"""Ordinary questions with long answers, for the CHAT workload. Every fourth asks for code."""

QUESTIONS = (
    "Explain how vaccines train the immune system.",
    "I have three days in Lisbon. Plan my trip.",
    "What should I think about before adopting a dog?",
    "Write a Python class for a least-recently-used cache, and explain it.",
    "Why did the Roman Empire fall? Give the main theories.",
    "Write an email to my landlord about a broken heater that has gone unrepaired for two weeks.",
    "Give me a recipe for a vegetable curry.",
    "Write a JavaScript function that debounces another, with an example of its use.",
    "Compare renting a home with buying one.",
    "Tell me a short story about a lighthouse keeper.",
    "How do I get better at public speaking?",
    "Write a Python script that counts the words in each file of a folder.",
    "Describe how a jet engine works, step by step.",
    "Make me a four-week plan to start running.",
    "What are the arguments for and against nuclear power?",
    "Write SQL that creates tables for a library, and a query for overdue books.",
    "Explain inflation to a teenager, with examples.",
    "Write a cover letter for a junior accountant.",
    "How do bees make honey, and why?",
    "Write a C function that reverses a linked list, and explain it.",
)
