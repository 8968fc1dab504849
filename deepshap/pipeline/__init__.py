"""From images to explanations: the methods, their references and the fallback."""
