"""The attention kernels. No score leaves the registers, so memory is linear in the sequence."""
