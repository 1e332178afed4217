"""What a checkpoint is made of: typed trees, the manifest and safetensors files. No I/O."""
