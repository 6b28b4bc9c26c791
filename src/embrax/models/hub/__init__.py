"""Reading and writing the folders of transformers and peft."""
