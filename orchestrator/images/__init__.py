"""Images as rlrun holds them. Pillow is imported only once there is one."""
