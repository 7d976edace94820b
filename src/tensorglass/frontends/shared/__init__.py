"""What the frontends share: ways to spell common operators in ours, over symbolic sizes."""
