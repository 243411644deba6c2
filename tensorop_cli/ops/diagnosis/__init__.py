"""Finding the cause of a mismatch by changing one step of the op's formula."""
