"""The forms that a prior can have, and the choices among them that a certificate is charged for."""
