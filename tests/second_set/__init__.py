"""Jobs that a model wrote and labelled from the rules' specification alone, without the guard."""
