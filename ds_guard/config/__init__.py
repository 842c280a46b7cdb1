"""What a DeepSpeed config is: located documents, schemas by release, fp16 models."""
