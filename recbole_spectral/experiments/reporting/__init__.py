"""Result tables, figures and the HTML report of an experiment."""
