"""Recording what the engine asks of the compiled core, as a program that later jobs run."""
