"""What is wrong with this call? One answer from all of the analyses."""
