def ask(question):
    if question == "Crash":
        raise TimeoutError("The model did not answer")
    return {"answer": "Yes, within 30 days.", "references": ["Returns: within 30 days."]}
