from recipes.dpo import DPORecipe

if __name__ == "__main__":
    DPORecipe.main()
