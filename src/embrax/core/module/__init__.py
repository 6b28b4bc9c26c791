"""What a module is: its fields, how they are sorted and read, and their ties."""
