from recipes.audit import AuditRecipe

if __name__ == "__main__":
    AuditRecipe.main()
